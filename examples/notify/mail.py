"""Mails a gpulaunch event to the address in the first argument, through this machine's `sendmail`."""

import json
import subprocess
import sys
from email.message import EmailMessage

event = json.load(sys.stdin)
mail = EmailMessage()
mail["To"] = sys.argv[1]
mail["Subject"] = f"gpulaunch: {event['event']}"
mail.set_content(f"{event['text']}\n\n{event.get('failure_text') or ''}")
subprocess.run(["sendmail", "-t", "-i"], input=mail.as_bytes(), check=True)
