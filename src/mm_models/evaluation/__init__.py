"""How well a model answers: its predictions, their scores, and the reports of both."""
