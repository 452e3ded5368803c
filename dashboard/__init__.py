"""The Django project and the web face."""
