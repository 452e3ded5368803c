from typing import Any, cast

from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from dashboard.accounts import links, rules
from dashboard.accounts.forms import SignInForm, TokenForm
from dashboard.accounts.models import Token

CAME_BY_LINK = "came_by_link"  # a key of the session


def signed_in_user(request: HttpRequest) -> User:
    """The middleware lets nobody else reach a view."""
    return cast(User, request.user)


class SignIn(LoginView):
    form_class = SignInForm
    template_name = "accounts/sign_in.html"

    def form_invalid(self, form: Any) -> HttpResponse:
        response = super().form_invalid(form)
        if form.wait:
            response.status_code, response["Retry-After"] = 429, form.wait
        return response


@login_not_required
@never_cache
@require_GET
def follow_link(request: HttpRequest, secret: str) -> HttpResponse:
    if user := links.redeem(secret):
        auth.login(request, user)
        request.session[CAME_BY_LINK] = True
    elif not request.user.is_authenticated:
        return render(
            request, "accounts/sign_in.html", {"form": SignInForm(), "stale_link": True}, status=403
        )
    return redirect("/")


@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def password(request: HttpRequest) -> HttpResponse:
    user = signed_in_user(request)
    # A link is also how someone who forgot their password gets a new one.
    old_one_needed = user.has_usable_password() and not request.session.get(CAME_BY_LINK)
    form_class = PasswordChangeForm if old_one_needed else SetPasswordForm
    form = form_class(user, request.POST if request.method == "POST" else None)
    form.fields["new_password1"].help_text = "At least 8 characters, and not a common password."
    form.fields["new_password2"].help_text = ""
    if not form.is_valid():
        return render(request, "accounts/password.html", {"form": form, "role": rules.assigned(user)["role"]})
    form.save()
    auth.update_session_auth_hash(request, user)
    request.session.pop(CAME_BY_LINK, None)
    messages.success(request, f"Password saved. You can now sign in as {user.username} from any browser.")
    return redirect("accounts:password")


@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def tokens(request: HttpRequest) -> HttpResponse:
    user = signed_in_user(request)
    secret = None
    form = TokenForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        name, newest = form.cleaned_data["name"], form.cleaned_data["newest"]
        if newest is not None and (made := user.tokens.filter(name=name, pk__gt=newest).first()):
            messages.info(
                request, f"{made} is made already. If you did not copy it, revoke it and make another."
            )
            return redirect("accounts:tokens")
        # Shown in this reply, not after a redirect, which would have to store it.
        secret = Token.issue(user, name)
        form = TokenForm()
    context = {
        "form": form,
        "secret": secret,
        "tokens": user.tokens.all(),
        "role": rules.assigned(user)["role"],
    }
    return render(request, "accounts/tokens.html", context)


@require_POST
def revoke(request: HttpRequest, pk: int) -> HttpResponse:
    token = get_object_or_404(Token, pk=pk, user=request.user)
    token.delete()
    messages.success(request, f"Revoked {token}.")
    return redirect("accounts:tokens")
