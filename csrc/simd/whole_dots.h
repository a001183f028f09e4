// Where four products go straight into a 32-bit sum, `ByteDot` serves levels of any size.
#pragma once

constexpr bool kSumsInPairs = false;

template <LevelSize>
using DotFor = ByteDot;
