// Where the chase leaves its reflectors. Sweep s makes one at each position p, for the kBand rows from s + p kBand on.
#include "_kernels/view.cuh"

constexpr int kBand = kWarp;

using Line = Vector<kBand>;

// They lie by matrix, position and sweep. Each has its tau in place of its first entry, which is 1.
struct ChasedReflectors {
  FIELDS_OF(ChasedReflectors, lines, n, positions, matrix_lines);

  int sweeps(int position) const { return n - position * kBand; }

  Line* of(Index matrix, Index position) const {
    return lines + matrix * matrix_lines + position * n - position * (position - 1) / 2 * kBand;
  }
};
