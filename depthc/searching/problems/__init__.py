"""What a search can score: each kind of task, as inputs that can take any block next."""
