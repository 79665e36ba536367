"""The parallel task runner, and the output directory from which a run resumes."""
