"""The networks that play: encoders, actor and critic."""
