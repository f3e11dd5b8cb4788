"""Emulators of the six hosted target kinds."""

import json
import time
from base64 import b64decode
from email import message_from_bytes
from urllib.parse import parse_qsl

from tests.helpers.emulators.server import EmulatedServiceError, Emulator, Response

CHINESE_LABELS = {"red": "红色", "green": "绿色", "blue": "蓝色"}


def assign_scores(labels):
    return [(label, 0.9 / rank) for rank, label in enumerate(labels, 1)]


class GoogleEmulator(Emulator):
    kind, secret_name, path = "google", "GOOGLE_API_KEY", "/v1/images:annotate"
    token = "planted-google-oauth-token"

    def handle_request(self, request, arrival_time):
        if request.path == "/token":
            return Response(200, {"access_token": self.token, "expires_in": 3600})
        return super().handle_request(request, arrival_time)

    def is_authorized(self, request):
        # Accepts the emulator's OAuth token, or any self-signed JWT.
        self.bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        has_valid_token = self.bearer.startswith((self.token, "ey"))
        return has_valid_token or request.headers.get("x-goog-api-key") == self.key

    def parse_request(self, request):
        body = json.loads(request.body)
        return [b64decode(item["image"]["content"]) for item in body["requests"]], None, body

    def validate_request(self, request, entry):
        features = {
            tuple(feature["type"] for feature in item["features"])
            for item in entry.body["requests"]
        }
        if len(entry.images) > 16 or len(request.body) > 10_000_000 or features != {(4,)}:
            return "bad-request"
        return super().validate_request(request, entry)

    def classify_image(self, png, prompt):
        try:
            return super().classify_image(png, prompt)
        except EmulatedServiceError:
            return None

    def build_success(self, predictions):
        return Response(
            200, {"responses": [self._annotate_image(labels) for labels in predictions]}
        )

    def _annotate_image(self, labels):
        if labels is None:
            return {"error": {"code": 3, "message": "Bad image data."}}
        annotations = [
            {"mid": f"/m/{name}", "description": name, "score": score, "topicality": score}
            for name, score in assign_scores(labels)
        ]
        return {"labelAnnotations": annotations} if labels else {}

    def build_error(self, name, message):
        status, code, reason = {
            "credentials": (400, "INVALID_ARGUMENT", "API_KEY_INVALID"),
            "quota": (403, "PERMISSION_DENIED", "BILLING_DISABLED"),
            "throttle": (429, "RESOURCE_EXHAUSTED", "RATE_LIMIT_EXCEEDED"),
            "server": (503, "UNAVAILABLE", None),
        }.get(name, (400, "INVALID_ARGUMENT", None))
        details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason}]
        error = {"code": status, "message": message, "status": code}
        return Response(status, {"error": error | ({"details": details} if reason else {})})

    def build_failure(self, entry):
        if entry.fault == "inside-200":
            error = {"error": {"code": 14, "message": "The service is unavailable."}}
            return Response(200, {"responses": [error] * len(entry.images)})
        return super().build_failure(entry)


class BaiduEmulator(Emulator):
    """Returns Chinese labels. `token_script` lists the responses to the first token requests."""

    kind, secret_name = "baidu", "BAIDU_API_KEY"
    path = "/rest/2.0/image-classify/v2/advanced_general"
    image_size_range, max_image_bytes = (15, 8192), 6_000_000
    secret_key = "planted+baidu/secret=.52d8e6"

    def __init__(self, *, token_script=(), **options):
        super().__init__(**options)
        self.token_script = list(token_script)
        self.tokens = []
        self.issued_at = None  # for the latest token, on the monotonic clock
        self._expired_tokens, self._used_tokens = set(), set()

    @property
    def environment(self):
        return {self.secret_name: self.key, "BAIDU_SECRET_KEY": self.secret_key}

    @property
    def secrets(self):
        return super().secrets + self.tokens

    def handle_request(self, request, arrival_time):
        if request.path == "/oauth/2.0/token":
            return self._issue_token(request.query)
        response = super().handle_request(request, arrival_time)
        if (
            isinstance(response, Response)
            and isinstance(response.body, dict)
            and "result" in response.body
        ):
            self._used_tokens.add(request.query["access_token"])
        return response

    def _issue_token(self, query):
        self._closed.wait(self.latency)
        if self.token_script:
            return self.token_script.pop(0)
        if (query["client_id"], query["client_secret"]) != (self.key, self.secret_key):
            message = f"unknown client {query['client_id']}"
            return Response(401, {"error": "invalid_client", "error_description": message})
        self.tokens.append(token := f"24.planted-baidu-token-{len(self.tokens):04}")
        self.issued_at = time.monotonic()
        scope = "public brain_all_scope"
        return Response(200, {"access_token": token, "expires_in": 2592000, "scope": scope})

    def validate_request(self, request, entry):
        token = request.query.get("access_token")
        if token is None:
            return "credentials"
        return "stale" if token in self._expired_tokens or token not in self.tokens else None

    def expire_token(self, request):
        token = request.query["access_token"]
        if token not in self._used_tokens:  # no token expires before its first use
            return "server"
        self._expired_tokens.add(token)
        return "expired"

    def parse_request(self, request):
        body = dict(parse_qsl(request.body.decode()))
        return [b64decode(body["image"])], None, body

    def format_labels(self, prediction):
        return [CHINESE_LABELS.get(label, label) for label in super().format_labels(prediction)]

    def build_success(self, predictions):
        result = [
            {"keyword": label, "root": "颜色", "score": score}
            for label, score in assign_scores(predictions[0])
        ]
        return Response(200, {"log_id": 1, "result_num": len(result), "result": result})

    def build_error(self, name, message):
        codes = {"credentials": 14, "quota": 17, "throttle": 18, "server": 2, "stale": 110}
        codes |= {"expired": 111, "inside-200": 282000, "bad-request": 216100}
        body = {"error_code": codes.get(name, 216202), "error_msg": message}
        return Response(500 if name == "server" else 200, body)


class _ChatEmulator(Emulator):
    path = "/chat/completions"

    def parse_request(self, request):
        body = json.loads(request.body)
        image, text = body["messages"][0]["content"]
        return [b64decode(image["image_url"]["url"].split(",")[-1])], text["text"], body

    def format_labels(self, prediction):
        return super().format_labels(prediction)[:1]

    def build_success(self, predictions):
        return self.build_completion("".join(predictions[0]) or None)

    def build_completion(self, content, finish_reason="stop"):
        message = {"role": "assistant", "content": content}
        choice = {"index": 0, "finish_reason": finish_reason, "message": message}
        usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
        return Response(200, {"id": "1", "created": 1, "choices": [choice], "usage": usage})


class QwenEmulator(_ChatEmulator):
    kind, secret_name = "qwen", "DASHSCOPE_API_KEY"
    base_path, path = "/api/v1", "/services/aigc/multimodal-generation/generation"
    image_size_range, max_image_bytes = (11, 10_000), 7_500_000

    def parse_request(self, request):
        body = json.loads(request.body)
        image, text = body["input"]["messages"][0]["content"]
        return [b64decode(image["image"].split(";base64,")[1])], text["text"], body

    def build_completion(self, content, finish_reason="stop"):
        message = {"role": "assistant", "content": [{"text": content}] if content else []}
        output = {"choices": [{"finish_reason": finish_reason, "message": message}]}
        return Response(200, {"request_id": "r", "output": output, "usage": {"input_tokens": 9}})

    def build_error(self, name, message):
        status, code = {
            "credentials": (401, "InvalidApiKey"),
            "quota": (400, "Arrearage"),
            "throttle": (429, "Throttling.RateQuota"),
            "server": (500, "InternalError"),
            "inside-200": (200, "InternalError.Algo"),
            "moderated": (400, "DataInspectionFailed"),
        }.get(name, (400, "InvalidParameter"))
        return Response(status, {"request_id": "r", "code": code, "message": message})


class ChatGlmEmulator(_ChatEmulator):
    kind, secret_name, base_path = "chatglm", "ZHIPUAI_API_KEY", "/api/paas/v4"
    image_size_range, max_image_bytes = (1, 6000), 4_999_999

    def build_success(self, predictions):
        text = "".join(predictions[0])
        return self.build_completion(text and f"\n<|begin_of_box|>{text}<|end_of_box|>")

    def build_error(self, name, message):
        if name == "inside-200":
            return self.build_completion("", "network_error")
        status, code = {
            "credentials": (401, "1000"),
            "quota": (429, "1113"),
            "throttle": (429, "1302"),
            "server": (500, "500"),
            "moderated": (400, "1301"),
        }.get(name, (400, "1210"))
        return Response(status, {"error": {"code": code, "message": message}})


class OpenAiEmulator(_ChatEmulator):
    kind, secret_name, base_path = "openai", "OPENAI_TEST_KEY", "/v1"

    def build_target_config(self, **overrides):
        return super().build_target_config(
            **{"model": "emulated", "key": self.secret_name} | overrides
        )

    def build_error(self, name, message):
        status, code = {
            "credentials": (401, "invalid_api_key"),
            "quota": (429, "insufficient_quota"),
            "throttle": (429, "rate_limit_exceeded"),
            "server": (500, None),
            "inside-200": (200, 502),
            "moderated": (400, "content_policy_violation"),
        }.get(name, (400, None))
        return Response(status, {"error": {"code": code, "message": message}})


class HttpEmulator(Emulator):
    """A custom classifier that accepts a raw, multipart or JSON body."""

    kind, secret_name, base_path, path = "http", "HTTP_TEST_TOKEN", "/predict", ""

    def build_target_config(self, **overrides):
        headers = {"Authorization": f"Bearer ${{{self.secret_name}}}"}
        return super().build_target_config(
            **{"labels": "predictions[*].label", "headers": headers} | overrides
        )

    def is_authorized(self, request):
        return super().is_authorized(request) or request.query.get("key") == self.key

    def parse_request(self, request):
        content_type = request.headers["Content-Type"]
        if content_type == "image/png":
            return [request.body], None, None
        if content_type == "application/json":
            value = body = json.loads(request.body)
            while not isinstance(value, str):  # the first string at any depth
                value = next(iter(value.values() if isinstance(value, dict) else value))
            return [b64decode(value)], None, body
        form = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + request.body)
        [part] = form.get_payload()
        name = part.get_param("name", header="Content-Disposition")
        return [part.get_payload(decode=True)], None, name

    def build_success(self, predictions):
        labels = [
            {"label": label, "score": score} for label, score in assign_scores(predictions[0])
        ]
        return Response(200, {"predictions": labels})

    def build_error(self, name, message):
        statuses = {"credentials": 401, "quota": 402, "throttle": 429, "server": 503}
        return Response((statuses | {"inside-200": 200}).get(name, 422), {"error": message})


SERVICES = (GoogleEmulator, BaiduEmulator, QwenEmulator, ChatGlmEmulator)
EMULATORS = (*SERVICES, OpenAiEmulator, HttpEmulator)
