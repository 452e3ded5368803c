"""All that knows vast.ai. The rest of Roundhouse sees only provider.py, as a `Provider`."""
