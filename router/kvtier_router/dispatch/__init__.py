"""Running a request on its worker, and on another if that one fails it."""
