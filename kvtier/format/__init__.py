"""What is stored on disk. Every later release must open it: see docs/internals/formats.md."""
