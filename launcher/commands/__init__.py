"""One module for each command, each with `main(argv) -> exit status`."""

CONFIG_ENDINGS = (".yaml", ".yml")
COMMANDS = {
    "train": "check, plan and train (the default); the same command again continues an unfinished run.dir",
    "run": "supervise your own training command: ftlaunch run -- python train.py",
    "import": "translate a config of axolotl, LLaMA-Factory or trl",
    "plan": "run every check, and show the plan with its reasons, time and cost",
    "data": "show what the model will see and learn",
    "doctor": "test this machine",
    "diagnose": "name the cause of failure in any training log",
    "status": "show one run, or a table of the runs under runs/",
    "resume": "continue a run from its stored config",
    "generate": "answer with the tuned model",
    "predict": "answer every row of a file: ftlaunch predict RUN new.csv -o answered.csv",
    "eval": "score the original against the tuned model, and show what went wrong",
    "compare": "score several runs on the same rows, and name the best",
    "serve": "serve the tuned model behind OpenAI's API",
    "export": "write one merged model",
    "report": "write a run's report.html",
    "clean": "free the disk that finished runs no longer need",
    "submit": "submit the run to SLURM or Kubernetes",
    "completion": "print a shell's completion script",
}
