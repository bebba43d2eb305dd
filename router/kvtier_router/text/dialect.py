"""A chat in the terms of one template."""

from kvtier_router.request import Chat


class Dialect:
    def __init__(self, template: str) -> None:
        self._template = template

    def adapt(self, chat: Chat) -> Chat:
        return chat
