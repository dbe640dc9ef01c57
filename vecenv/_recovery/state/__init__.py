"""An env's state: taking what has changed since it was built, and naming what cannot be taken."""
