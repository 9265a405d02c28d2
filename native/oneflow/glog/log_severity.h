// OneFlow's wheel has glog's other headers, but lacks this one. They include it inside a namespace.
#pragma once

using LogSeverity = int;
constexpr int GLOG_INFO = 0, GLOG_WARNING = 1, GLOG_ERROR = 2, GLOG_FATAL = 3, NUM_SEVERITIES = 4;
constexpr int INFO = GLOG_INFO, WARNING = GLOG_WARNING, ERROR = GLOG_ERROR, FATAL = GLOG_FATAL;
