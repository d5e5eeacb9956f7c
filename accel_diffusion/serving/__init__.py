"""From settings to image files: what the command line, the HTTP server and batch jobs share."""
