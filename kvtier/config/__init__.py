"""Reading what users write: settings, YAML, sizes and text files."""
