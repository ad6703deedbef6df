"""The messages we exchange with kubelet. `make proto` generates the code."""
