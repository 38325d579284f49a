"""The router's sockets: those of clients, those of workers, and who may connect."""
