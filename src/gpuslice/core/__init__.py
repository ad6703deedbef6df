"""Cards, requests, the ledger and placement. Pure: no I/O, no clock, no Kubernetes."""
