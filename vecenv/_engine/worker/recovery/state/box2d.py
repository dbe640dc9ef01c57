"""Box2D's worlds, in which the order of contacts depends on every body that they have ever held."""

import sys
from typing import Any


def worlds_of(env: Any) -> list[Any]:
    kind = getattr(sys.modules.get("Box2D"), "b2World", None)
    return [value for value in vars(env).values() if type(value) is kind]


def has_solid_ground(world: Any) -> bool:
    """Without it, as on CarRacing's track of sensors, the order moves nothing."""
    static = sys.modules["Box2D"].b2_staticBody
    ground = [body for body in world.bodies if body.type == static]
    return any(not fixture.sensor for body in ground for fixture in body.fixtures)
