/* Stands in for libblas under Netlib's test programs. Each call goes to the test through a socket, and the
   test then asks to read and write this process's memory. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { RETURN, READ, WRITE };

struct Call { char name[8]; void *arguments[13]; };
struct Request { uint64_t kind; void *address; uint64_t size; };

static void forward(struct Call call) {
  const int test = atoi(getenv("SHIM_SOCKET"));
  struct Request request;
  send(test, &call, sizeof call, 0);
  while (recv(test, &request, sizeof request, MSG_WAITALL) == sizeof request) {
    if (request.kind == RETURN) return;
    if (request.kind == READ) send(test, request.address, request.size, 0);
    else recv(test, request.address, request.size, MSG_WAITALL);
  }
  exit(1);
}

/* gemm has the most arguments. Of the others' the test ignores what is too many. */
#define ROUTINE(name)                                                                                    \
  void name##_(void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i, void *j, \
               void *k, void *l, void *m) {                                                              \
    forward((struct Call){#name, {a, b, c, d, e, f, g, h, i, j, k, l, m}});                              \
  }
#define LEVEL_3(type) \
  ROUTINE(type##gemm) ROUTINE(type##symm) ROUTINE(type##syrk) ROUTINE(type##syr2k) ROUTINE(type##trmm) ROUTINE(type##trsm)

LEVEL_3(s)
LEVEL_3(d)
