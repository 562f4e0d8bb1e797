"""What Ray's own `serve run` command deploys: replicas of the app of `mm-models serve`, behind one port."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import InputError, require_extra
from ..hub.defaults import DEFAULT_MODEL
from ..serving.settings import ServerSettings
from .options import Precision
from .serve import DEFAULTS, PACKAGES

SHUTDOWN_SECONDS = 120  # for running requests


@dataclass(frozen=True)
class Arguments:
    """Besides `replicas` and `cores`, the options of `mm-models serve`."""

    replicas: int = 1
    cores: int = 1  # of each replica
    model: str = DEFAULT_MODEL
    name: str | None = None
    image_host: str = ""  # separated by commas
    longest_edge: int | None = None
    device: str | None = None
    dtype: Precision | None = None
    bits: int | None = None
    compile: bool = False
    drawing_weights: bool = True
    vq_decoder: str | None = None
    max_batch_size: int = 8
    max_queue: int = DEFAULTS.max_queue
    max_body_mib: int = DEFAULTS.max_body_mib
    max_images: int = DEFAULTS.max_images
    max_pixels: int = DEFAULTS.max_pixels
    max_tokens: int = DEFAULTS.max_tokens

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Arguments":
        """Ray passes on what was typed, as text."""
        from pydantic import TypeAdapter

        known = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise InputError(f"There is no argument {unknown[0]!r}. The arguments are {', '.join(known)}.")
        arguments = TypeAdapter(cls).validate_python(given)
        if arguments.device not in (None, "cpu"):
            raise InputError("Ray gives each replica its GPU. Leave device out, or pass device=cpu.")
        if min(arguments.replicas, arguments.cores, arguments.max_batch_size) < 1:
            raise InputError("replicas, cores and max_batch_size must be at least 1.")
        return arguments

    def settings(self) -> ServerSettings:
        """With no page, since a browser's session would have to stay with one replica."""
        return ServerSettings(
            api_key=os.environ.get("MM_MODELS_API_KEY"),
            image_hosts=[host for host in self.image_host.split(",") if host],
            page=False,
            max_queue=self.max_queue,
            max_body_mib=self.max_body_mib,
            max_images=self.max_images,
            max_pixels=self.max_pixels,
            max_tokens=self.max_tokens,
        )

    def engine_options(self) -> dict[str, Any]:
        names = ("longest_edge", "device", "dtype", "bits", "compile", "vq_decoder", "max_batch_size")
        return {name: getattr(self, name) for name in names} | {"draws": self.drawing_weights}


def ray_serve_app(arguments: Mapping[str, Any]) -> Any:
    """The application for `serve run mm_models:ray_serve_app model=NAME replicas=2`, or for `ray.serve.run`."""
    require_extra("ray", "Ray Serve", "ray", *PACKAGES)
    from ray import serve

    from ..hub.loading import Checkpoint
    from .drawing_job import lasting_name

    chosen = Arguments.read(arguments)
    settings, options = chosen.settings(), chosen.engine_options()
    options["vq_decoder"] = chosen.vq_decoder and lasting_name(chosen.vq_decoder)
    model = Checkpoint.find(lasting_name(chosen.model)).name

    @serve.ingress()
    class Replica:
        def __serve_build_asgi_app__(self) -> Any:
            from .serving import load_app

            app = load_app(model, settings, chosen.name, **options)
            self.service = app.state.service
            return app

        def check_health(self) -> None:
            if not self.service.is_alive:
                raise RuntimeError("The engine has stopped.")

    deployment = serve.deployment(
        Replica,
        num_replicas=chosen.replicas,
        ray_actor_options={"num_cpus": chosen.cores, "num_gpus": int(chosen.device is None)},
        # Ray fills the nearest replica before it tries another machine's, so requests must wait with Ray, not there.
        max_ongoing_requests=chosen.max_batch_size,
        max_queued_requests=max(1, chosen.replicas * chosen.max_queue),
        graceful_shutdown_timeout_s=SHUTDOWN_SECONDS,
    )
    return deployment.bind()
