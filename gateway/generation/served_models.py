"""Finds the model that a request names, among those that its tenant may use."""

from collections.abc import Iterator, Sequence

from tenure.gateway.errors import ApiError
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.tenancy.controls import Controls


class ServedModels:
    def __init__(self, models: Sequence[ServedModel], controls: Controls) -> None:
        """The first of `models` is the default."""
        self._models = models
        self._controls = controls

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def of(self, tenant: str | None) -> Sequence[ServedModel]:
        """Nothing that a tenant is told may depend on any other model."""
        if (allowed := self._controls.allowed_models.get(tenant or "")) is None:
            return self._models
        return [model for model in self._models if allowed.intersection(model.names)]

    def find(self, name: str | None = None, tenant: str | None = None) -> ServedModel:
        models = self.of(tenant)
        for model in models:
            if name is None or name in model.names:
                return model
        served = ", ".join(repr(model.name) for model in models)
        message = f"The model {str(name)[:200]!r} is not served here. This server has {served}."
        message = message if models else "This server has no model for you."
        raise ApiError(404, "model_not_found", message, param="model")

    def obstacle(self) -> str | None:
        """Returns why no enabled model could serve a full context window now, or None if one could."""
        obstacles = [model.engine.obstacle() for model in self._models if not model.switch.reason]
        if None in obstacles or not obstacles:
            return None
        return obstacles[0] if len(self._models) == 1 else "no model has its workers and their pools"
