"""The mathematics task: answer extraction, the grader and the symbolic verifier."""
