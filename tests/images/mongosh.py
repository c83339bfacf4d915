#!/usr/bin/env python3
"""A substitute for mongosh, which no reachable registry provides. Runs one database command.

Usage: mongosh URI COMMAND_JSON
"""

import json
import sys

from pymongo import MongoClient

command = json.loads(sys.argv[2])
print(json.dumps(MongoClient(sys.argv[1]).get_default_database().command(command), default=str))
