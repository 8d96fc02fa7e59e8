"""Learning and evaluating from logged episodes, with no new interaction."""
