"""`gradstitch worker`: an HTTP front, and one process that holds the device."""
