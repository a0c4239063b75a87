"""From an unknown GPU to a model: targeted vectors, random suites, GPU kits and refinement."""
