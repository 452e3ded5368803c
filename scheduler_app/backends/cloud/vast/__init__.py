"""Renting from vast.ai. Only `client` imports httpx."""
