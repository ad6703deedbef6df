"""ResourceClaims as a way to ask: what each pending pod's claims come to, and who shares them."""
