from dataclasses import dataclass

import pytest

from ray_torchsource import JobServer


@dataclass
class Divide:
    by: int


class DivideAgain(Divide):
    pass


class Divider(JobServer):
    def __init__(self):
        self.value = 12
        self.register(Divide, self.divide)

    def divide(self, message):
        self.value //= message.by
        return self.value


def test_a_message_goes_to_the_callback_of_its_nearest_class():
    server = Divider()
    assert server.handle(DivideAgain(2)) == 6
    server.register(DivideAgain, lambda message: "again")
    assert [server.handle(DivideAgain(2)), server.handle(Divide(2))] == ["again", 3]


def test_the_base_class_knows_no_job():
    Divider()
    with pytest.raises(TypeError, match=r"no callback for a message of type Divide \(it knows: none\)"):
        JobServer().handle(Divide(1))


@pytest.mark.parametrize(
    ("message_type", "callback", "complaint"),
    [(Divide(1), print, "messages' class"), (int, 3, "must be a function"), (Divide, print, "already has")],
)
def test_a_bad_registration_is_refused(message_type, callback, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Divider().register(message_type, callback)
