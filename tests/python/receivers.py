"""A webhook server and an SMTP server on loopback, which record what they receive.

Each reserves its port when it is created, and refuses connections until `listen` is called.
"""

import asyncio
import email
import email.policy
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ssl import SSLContext
from typing import Any

from aiosmtpd.smtp import SMTP, AuthResult, Envelope, LoginPassword
from pipeline import reserve_port

WEBHOOK_PATH = "/hooks/secret-token"


class WebhookServer(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.socket = self.enter_context(reserve_port())
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}{WEBHOOK_PATH}"
        self.accepted: list[Any] = []
        self.rejected: list[Any] = []

    def listen(
        self, failure_count: int = 0, failure_status: int = 503, tls: SSLContext | None = None
    ) -> None:
        """Rejects the first `failure_count` notifications with `failure_status`, and accepts the others."""
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                assert self.path == WEBHOOK_PATH
                assert self.headers["Content-Type"] == "application/json"
                notification = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                should_fail = len(webhook.rejected) < failure_count
                (webhook.rejected if should_fail else webhook.accepted).append(notification)
                self.send_response(failure_status if should_fail else 204)
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        server = self.enter_context(ThreadingHTTPServer(self.socket.getsockname(), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)


class SmtpServer(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.socket = self.enter_context(reserve_port())
        self.url = f"smtp://127.0.0.1:{self.socket.getsockname()[1]}"
        self.emails: list[Any] = []
        self.logins: list[tuple[str, str]] = []
        self.remaining_failures = 0

    def listen(
        self, failure_count: int = 0, tls: SSLContext | None = None, starttls: SSLContext | None = None
    ) -> None:
        """Rejects the first `failure_count` emails with a transient error, and accepts the others."""
        self.remaining_failures = failure_count

        def create_session() -> SMTP:
            return SMTP(
                self,
                hostname="localhost",
                tls_context=starttls,
                authenticator=self.record_login,
                auth_require_tls=starttls is not None,
            )

        loop = asyncio.new_event_loop()
        loop.run_until_complete(loop.create_server(create_session, sock=self.socket.dup(), ssl=tls))
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def record_login(self, *arguments: Any) -> AuthResult:
        credentials: LoginPassword = arguments[-1]
        self.logins.append((credentials.login.decode(), credentials.password.decode()))
        return AuthResult(success=True)

    async def handle_DATA(self, _server: object, _session: object, envelope: Envelope) -> str:
        if self.remaining_failures:
            self.remaining_failures -= 1
            return "451 Try again later"
        message = email.message_from_bytes(envelope.original_content or b"", policy=email.policy.default)
        message["Envelope-To"] = ", ".join(envelope.rcpt_tos)
        self.emails.append(message)
        return "250 OK"

    def list_notification_texts(self) -> list[str]:
        """An email has one line for each notification: its time, two spaces, and its text."""
        bodies = [message.get_body("plain").get_content() for message in self.emails]
        return [line.split("  ", 1)[1] for body in bodies for line in body.splitlines()]
