"""`cnf.train`, which joins a config, its task, a trainer and a run folder."""
