"""A computation that is described once, as tasks and edges, and replayed as one CUDA graph."""

from trilith.graph._graph import Graph
from trilith.graph._nodes import Part
from trilith.graph._policies import StreamPolicy, parallel, sequential
from trilith.graph._task import Task

__all__ = ["Graph", "Part", "StreamPolicy", "Task", "parallel", "sequential"]
