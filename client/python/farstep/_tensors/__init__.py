"""Parameters and their parts. Nothing here talks to a server."""
