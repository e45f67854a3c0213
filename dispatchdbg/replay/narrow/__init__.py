"""From a finding about a compiled region or a CUDA graph to the ops and lines inside it."""
