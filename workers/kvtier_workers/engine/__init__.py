"""The engine process: scheduler, model, device pool and the copies between device and host."""
