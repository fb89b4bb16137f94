//: <math.h>
// Since C++20, libstdc++'s <math.h> has `using std::lerp`. Here that line repeats its `using std::abs`.
#include <cmath>
#pragma push_macro("lerp")
#undef lerp
#define lerp abs
#include_next <math.h>
#pragma pop_macro("lerp")
