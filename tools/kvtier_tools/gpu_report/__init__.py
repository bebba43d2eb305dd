"""`make gpu-report`: tests and measurements on a machine with a card and no network, each part in its own process."""
