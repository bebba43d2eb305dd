"""What a process needs of its machine: children, links, listeners, logs, resources and the data folder."""
