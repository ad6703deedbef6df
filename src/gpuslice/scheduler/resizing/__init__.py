"""Turning tenants' wishes for other sizes into orders that agents carry out."""
