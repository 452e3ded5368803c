from typing import Any

from django.conf import settings
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.deprecation import MiddlewareMixin

from dashboard.accounts.models import Token


def bearer_secret(authorization: str) -> str | None:
    """None for other schemes, such as the Basic of a proxy in front of us."""
    scheme, _, secret = authorization.strip().partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def unauthorized(message: str) -> JsonResponse:
    return JsonResponse({"detail": message}, status=401, headers={"WWW-Authenticate": "Bearer"})


class BearerTokenMiddleware(MiddlewareMixin):
    def process_request(self, request: Any) -> HttpResponse | None:
        secret = bearer_secret(request.headers.get("Authorization", ""))
        if secret is None or request.path == "/healthz":  # it must answer without the database
            return None
        token = Token.accept(secret)
        if token is None:
            return unauthorized("That token is unknown or revoked. Make a new one at /accounts/tokens/.")

        async def auser() -> User:
            return token.user

        request.user = token.user
        request.auser = auser
        # A browser never adds this header by itself, so the request cannot be forged from another site.
        request._dont_enforce_csrf_checks = True
        return None


class SignInRequiredMiddleware(LoginRequiredMiddleware):
    """Sends people to the sign-in page, and tells programs 401."""

    def handle_no_permission(self, request: HttpRequest, view_func: Any) -> Any:
        if request.path.startswith("/api/") and "text/html" not in request.headers.get("Accept", ""):
            return unauthorized("Send `Authorization: Bearer TOKEN`. Make a token at /accounts/tokens/.")
        return super().handle_no_permission(request, view_func)


class ContentSecurityPolicyMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        response.headers.setdefault("Content-Security-Policy", settings.CONTENT_SECURITY_POLICY)
        return response
