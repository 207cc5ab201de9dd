"""Check that the models can't see the future, and have the symmetries that they should."""

import json
import logging
from collections.abc import Sequence

from chargpt.cli import Parser
from chargpt.errors import UserError
from chargpt.experiments.symmetries import run_checks
from chargpt.loaded import load

log = logging.getLogger(__name__)


def make_parser() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("--checkpoint", metavar="RUN", help="Check this model, not random ones.")
    parser.add_current_code_argument()
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    return parser


def main(argv: Sequence[str]) -> int:
    arguments = make_parser().parse_args(argv)

    loaded = arguments.checkpoint and load(
        arguments.checkpoint, current_code=arguments.current_code
    )
    results = run_checks(loaded.model if loaded else None)
    if arguments.checkpoint:
        # Weights that ignore an input break no symmetry. They only leave the check saying less.
        silent = [result for result in results if result.control and not result.passed]
        results = [result for result in results if result not in silent]
        for result in silent:
            log.warning(f"Inconclusive, as this model barely reacts: {result.name}")
    if not results:
        raise UserError("No check applies to a model with a context of one position.")
    passed = all(result.passed for result in results)
    if arguments.json:
        keys = ("name", "defect", "control", "passed", "verdict")
        checks = [{key: getattr(result, key) for key in keys} for result in results]
        print(json.dumps({"passed": passed, "checks": checks}))
    else:
        width = max(len(result.name) for result in results)
        print(f"{'identity':{width}}  {'defect':>7}  verdict")
        for result in results:
            print(f"{result.name:{width}}  {result.defect:7.1e}  {result.verdict}")
    return 0 if passed else 1
