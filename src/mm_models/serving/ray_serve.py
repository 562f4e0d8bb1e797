"""What Ray's own `serve run` command deploys: replicas of `create_app`, behind one port."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..engine.limits import Limits
from ..errors import InputError, require_extra
from ..hub.defaults import DEFAULT_MODEL
from ..hub.loading import Checkpoint
from .app import create_app
from .settings import ServerSettings, chosen_key, named_adapters, require_packages

SHUTDOWN_SECONDS = 120  # for running requests
OWN_TYPES = {"model": str, "replicas": int, "cores": int, "image_host": str, "allow_origin": str, "adapter": str}
# A browser's session would have to stay with one replica, and Ray's dashboard shows the arguments.
NOT_OFFERED = ("page", "point", "api_key", "tensor_parallel", "image_hosts", "allow_origins", "adapters")


def ray_serve_app(arguments: Mapping[str, Any]) -> Any:
    """Replicas of the server, as a Ray Serve application. The key is read from `MM_MODELS_API_KEY`.

    Args:
        arguments: `replicas`, the `cores` of each, and the keywords of `create_app` other than `page`, `point`,
            `api_key` and `tensor_parallel`. Values may be text. `image_host`, `allow_origin` and `adapter` are
            written as the command's flags, with commas between several.

    Returns:
        The application for `ray.serve.run`, or for `serve run mm_models:ray_serve_app model=NAME replicas=2`.

    Example:
        ```python
        ray.serve.run(mm_models.ray_serve_app({"model": "deepseek-ai/Janus-Pro-1B", "replicas": 2}))
        ```
    """
    require_extra("ray", "Ray Serve", "ray")
    require_packages()
    from ray import serve

    keywords = read_arguments(arguments)
    replicas = keywords.pop("replicas")
    resources = {"num_cpus": keywords.pop("cores"), "num_gpus": int(keywords.get("device") is None)}
    checkpoint = Checkpoint.find(keywords["model"], keywords.get("revision"))
    keywords["revision"] = checkpoint.commit  # so that a replica that starts later has the same weights

    @serve.ingress()
    class Replica:
        def __serve_build_asgi_app__(self) -> Any:
            app = create_app(**keywords, page=False)
            self.engine = app.state.service.engine
            return app

        def check_health(self) -> None:
            if not self.engine.thread.is_alive():
                raise RuntimeError("The engine has stopped.")

    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options=resources,
        # Ray fills the nearest replica before it tries another machine's, so requests must wait with Ray, not there.
        max_ongoing_requests=keywords["max_batch_size"],
        max_queued_requests=max(1, replicas * keywords.get("max_queue", ServerSettings.max_queue)),
        graceful_shutdown_timeout_s=SHUTDOWN_SECONDS,
    )
    return deployment.bind()


def read_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Ray passes on what was typed, as text. Mistakes show here, before a replica starts."""
    from pydantic import TypeAdapter, ValidationError

    parameters = inspect.signature(create_app).parameters
    types = {name: parameters[name].annotation for name in parameters if name not in NOT_OFFERED} | OWN_TYPES
    keywords: dict[str, Any] = {"model": DEFAULT_MODEL, "replicas": 1, "cores": 1, "api_key": chosen_key(None)}
    for name, value in given.items():
        if name not in types:
            raise InputError(f"There is no argument {name!r}. The arguments are {', '.join(types)}.")
        try:
            keywords[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}: {error.errors()[0]['msg']}.") from None
    if str(keywords.get("bits")).isdecimal():
        keywords["bits"] = int(keywords["bits"])
    if keywords.get("device") not in (None, "cpu"):
        raise InputError("Ray gives each replica its GPU. Leave device out, or pass device=cpu.")
    if keywords.get("dtype") not in (None, "float32", "bfloat16", "float16"):
        raise InputError("dtype is float32, bfloat16 or float16.")
    if min(keywords["replicas"], keywords["cores"]) < 1:
        raise InputError("replicas and cores must be at least 1.")
    device = torch.device(keywords.get("device") or "cuda")
    limits = Limits(keywords.get("max_batch_size"), kv_cache_dtype=keywords.get("kv_cache_dtype"))
    keywords["max_batch_size"] = limits.on(device).max_batch_size  # Ray must know it before there is an engine
    for name in ("image_host", "allow_origin", "adapter"):
        keywords[f"{name}s"] = list(filter(None, keywords.pop(name, "").split(",")))
    ServerSettings(**{name: keywords[name] for name in inspect.signature(ServerSettings).parameters.keys() & keywords})
    keywords["adapters"] = {name: absolute(folder) for name, folder in named_adapters(keywords["adapters"]).items()}
    return keywords | {name: absolute(keywords[name]) for name in ("model", "vq_decoder") if keywords.get(name)}


def absolute(name: str) -> str:
    """A replica works in another folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
