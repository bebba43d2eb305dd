"""A worker's store, sized from its settings and wired to its processes, files and peers."""
