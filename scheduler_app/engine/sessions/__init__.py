"""One worker's link: what is sent over it, and the checks of what comes back."""
