from typing import Any

from django import forms
from django.contrib.auth.forms import AuthenticationForm

from dashboard.accounts import throttle
from dashboard.accounts.models import Token


class SignInForm(AuthenticationForm):
    error_messages = AuthenticationForm.error_messages | {"invalid_login": "Wrong username or password."}
    wait = 0

    def clean(self) -> dict[str, Any]:
        username = self.cleaned_data.get("username")
        if not (self.request and username and self.cleaned_data.get("password")):
            return self.cleaned_data
        self.wait = throttle.admit(self.request, username)
        if self.wait:
            raise forms.ValidationError(f"Too many failed sign-ins. Try again in {self.wait} s.")
        cleaned = super().clean()
        throttle.forgive(self.request, username)
        return cleaned


class TokenForm(forms.ModelForm):
    # The id of the user's newest token when the form was drawn. It shows when a reload sends the form again.
    newest = forms.IntegerField(required=False, min_value=0, max_value=2**63 - 1, widget=forms.HiddenInput)

    class Meta:
        model = Token
        fields = ["name"]
        widgets = {"name": forms.TextInput({"placeholder": "What is it for?"})}
