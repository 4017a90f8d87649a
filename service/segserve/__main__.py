from segserve.cli import program

raise SystemExit(program())
