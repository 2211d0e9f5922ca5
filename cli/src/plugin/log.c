// SPDX-License-Identifier: Apache-2.0
// Formats a plugin's log line and hands it to log.rs.
#include <stdarg.h>
#include <stdio.h>

void braid_cli_log_line(int level, const char *text);

void braid_cli_log(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
  (void)subsystems, (void)file, (void)line;
  char text[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  braid_cli_log_line(level, text);
}
