"""Usage: python -m stages STAGE SECONDS"""

import importlib
import sys

from stages import hang, host

host.prepare_environment()
hang.watch(float(sys.argv[2]))
importlib.import_module(f"stages.{host.STAGE}").main()
