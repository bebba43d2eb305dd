"""Models whose layers do not all keep every token: sliding windows and, in the simulator, recurrent state."""
