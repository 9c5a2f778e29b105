"""What training minimises. Each objective follows `cnf.objectives.base.Objective`."""
