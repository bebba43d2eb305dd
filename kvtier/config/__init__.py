"""Reading what users write: settings, YAML and sizes."""
