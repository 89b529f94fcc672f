#pragma once

#include <stdexcept>

#include "gemmsmith/export.hpp"

namespace gemmsmith {

/// Every failure of the library, such as a missing driver or a launch that the GPU refused.
class GEMMSMITH_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument breaks a rule. Nothing has been written.
class GEMMSMITH_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// An argument has a type that the call does not take. Nothing has been written.
class GEMMSMITH_API InvalidType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

}  // namespace gemmsmith
